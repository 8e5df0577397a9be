"""What the recurrent loops of every device share.

Sequences are time-major, (S, B, ...). The gates are in torch's order: i, f, g, o.

Only an LSTM's matmuls run in half precision. The cell state stays in fp32, because it adds small
updates to a large sum, and in bf16, 8 + 0.02 is 8.

Autograd would compute and accumulate each weight's gradient at every step, and would keep
(S, B, L, attention width) activations. Here a weight's gradient is one matmul after the loop, and
the backward pass recomputes those activations.
"""

from typing import NamedTuple

from torch import Tensor


class Layers(NamedTuple):
    """The tensors that every step of attention reads. A is its width, and K its kernel size.

    The hidden layer uses a sigmoid, which is cheaper than tanh. Since tanh(x) = 2 sigmoid(2x) - 1
    and softmax ignores a constant, the result is the same once the caller doubles the weights
    before and after that layer.
    """

    query: Tensor  # (A, decoder width)
    location: Tensor  # (A, 2K): the taps for the latest weights, and then for their running sum.
    energy: Tensor  # (A,)
    values: Tensor  # (B, L, encoder width)
    keys: Tensor  # (B, L, A)
    mask_bias: Tensor  # (B, L)


def weight_gradient(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Sum a linear layer's weight gradient over all steps in one matmul."""
    return outputs.flatten(0, 1).T @ inputs.flatten(0, 1).to(outputs.dtype)


def values_gradient(weights: Tensor, d_contexts: Tensor) -> Tensor:
    """Map (S, B, L) and (S, B, encoder width) to the gradient of `Layers.values`."""
    return weights.permute(1, 2, 0) @ d_contexts.transpose(0, 1)
