"""What ampkit relies on in torch's private names. A failure here means that torch has changed."""

import ctypes

import torch
from private_names import violations
from torch import nn

from ampkit import torch_private as private


def test_the_foreach_operations_work_on_lists():
    x = [torch.tensor([3.0, 4.0]), torch.tensor([1.0])]
    copies = private.foreach_mul(x, 1)
    private.foreach_mul_(x, 2)
    assert [norm.item() for norm in private.foreach_norm([*x, *copies])] == [10, 2, 5, 1]
    private.foreach_lerp_(x, list(copies), 0.5)
    assert x[0].tolist() == [4.5, 6]
    private.foreach_copy_(x, list(copies))
    assert x[0].tolist() == [3, 4]


def test_weight_norm_gives_each_row_its_length():
    weight = private.weight_norm(
        torch.tensor([[3.0, 4.0], [0.0, 2.0]]), torch.tensor([[10.0], [1.0]]), 0
    )
    assert weight.tolist() == [[6, 8], [0, 1]]


def test_the_c_interface_is_that_of_the_running_torch():
    threads = ctypes.c_uint32()
    assert private.c_interface().torch_get_num_threads(ctypes.byref(threads)) == 0
    assert threads.value == torch.get_num_threads()


def test_tensors_are_flattened_in_the_order_of_their_indices():
    tensors = [torch.tensor([[1, 2], [3, 4]]).T, torch.tensor(5), torch.zeros(0, dtype=torch.long)]
    assert private.flatten_tensors(tensors).tolist() == [1, 3, 2, 4, 5]


def test_a_modules_own_parameters_and_children_are_found_by_name():
    layer = nn.Linear(1, 1, bias=False)
    assert private.own_parameters(layer) == {"weight": layer.weight, "bias": None}
    assert private.own_children(nn.Sequential(layer)) == {"0": layer}


def test_a_modules_own_buffers_include_unset_ones_and_can_be_replaced():
    module = nn.Module()
    module.register_buffer("unset", None)
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("transient", torch.ones(2), persistent=False)
    assert [private.is_persistent(module, x) for x in ("saved", "transient")] == [True, False]
    assert list(private.own_buffers(module)) == ["unset", "saved", "transient"]
    private.own_buffers(module)["unset"] = torch.zeros(3)
    assert module.unset.numel() == 3


def test_a_dispatch_mode_sees_both_passes_and_can_tell_which_node_is_running():
    nodes = []

    class Watching(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            nodes.append(private.running_autograd_node())
            return func(*args, **(kwargs or {}))

    with Watching():
        y = torch.ones((), requires_grad=True).exp()
        number, forward = private.latest_node_number(), len(nodes)
        y.backward()
    assert nodes[:forward] == [None] * forward
    assert (private.node_number(y.grad_fn), y.grad_fn in nodes) == (number, True)
    assert private.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def test_the_recompile_limit_is_recognised_and_a_function_runs_without_recompiling():
    assert private.without_recompiling(torch.neg)(torch.ones(())) == -1
    assert private.is_recompile_limit(torch._dynamo.exc.FailOnRecompileLimitHit())
    assert not private.is_recompile_limit(RuntimeError())


def test_onednn_answers_for_both_half_precisions():
    if torch.backends.mkldnn.is_available():
        assert {private.onednn_supports(name) for name in ("bf16", "fp16")} <= {True, False}


def test_the_linter_finds_private_names_of_other_packages_and_of_torch(tmp_path):
    sources = {
        "ampkit/guard/a.py": "class A:\n    def f(self):\n        self._own = 1\n_B = 2",
        "ampkit/guard/b.py": "from ampkit.guard.a import _B\nx._own\nx._replace()",
        "ampkit/engine/c.py": "from ampkit.guard.a import _B\nguard._own = 3\ntorch._C",
        "ampkit/torch_private.py": "torch._C",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    names = sorted(line.split(": ")[1] for line in violations(tmp_path))
    assert names == ["_C", "_own", "ampkit.guard.a._B"]
