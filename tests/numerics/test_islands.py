import copy
import pickle
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from ampkit import fp32_island
from tests.helpers import DTYPES, autocast

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    content: object


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_function_computes_in_fp32_and_autocast_resumes_after_it(device, dtype):
    x = torch.full((2, 2), 256.0, dtype=dtype, device=device)
    with autocast(device, dtype):
        inside = fp32_island(torch.matmul)(x, other=x)
        closed_over = fp32_island(lambda: x.float() @ x.float())()
        outside = x.float() @ x.float()
    assert inside.tolist() == [[131072.0] * 2] * 2
    assert (inside.dtype, closed_over.dtype, outside.dtype) == (torch.float32, torch.float32, dtype)


def test_nested_arguments_are_widened_and_keep_their_types():
    half = torch.ones(2, dtype=torch.float16)
    nest = OrderedDict(a=[Pair(half, (Box({"b": half}),))], packed=pack_sequence([half]))
    seen = fp32_island(lambda value: value)(nest)
    assert type(seen) is OrderedDict
    assert seen["a"][0].left.dtype == seen["packed"].data.dtype == torch.float32
    assert seen["a"][0].right[0].content["b"].dtype == torch.float32
    assert nest["a"][0].right[0].content["b"] is half


def test_other_arguments_pass_as_they_are():
    others = [torch.ones(1, dtype=torch.float64), torch.arange(2), "text", None, Box, []]
    seen = fp32_island(lambda *values: values)(*others)
    assert all(one is other for one, other in zip(seen, others, strict=True))


def test_a_module_keeps_its_keys_and_survives_copying():
    layer = nn.Linear(2, 2)
    assert fp32_island(fp32_island(layer)) is layer
    assert list(layer.state_dict()) == ["weight", "bias"]
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        nn.init.zeros_(twin.weight)
        with autocast("cpu", torch.bfloat16):
            assert torch.equal(twin(torch.ones(2, dtype=torch.bfloat16)), twin.bias)


def test_a_half_module_is_raised_to_fp32():
    assert fp32_island(nn.Linear(2, 2).half())(torch.ones(2).half()).dtype == torch.float32


def test_it_decorates_classes_and_methods():
    @fp32_island
    class Whole(nn.Linear):
        pass

    class Part(nn.Linear):
        @fp32_island
        def forward(self, x):
            return super().forward(x)

    with autocast("cpu", torch.bfloat16):
        assert {kind(2, 2)(torch.ones(2).bfloat16()).dtype for kind in (Whole, Part)} == {
            torch.float32
        }


def test_autocast_is_restored_after_an_exception():
    with autocast("cpu", torch.bfloat16):
        with pytest.raises(ZeroDivisionError):
            fp32_island(lambda: 1 / 0)()
        assert torch.is_autocast_enabled("cpu")


def test_it_works_on_a_device_without_autocast():
    assert fp32_island(torch.exp)(torch.ones(2, device="meta").half()).dtype == torch.float32
