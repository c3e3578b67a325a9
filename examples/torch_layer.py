"""Learn the prices that explain observed decisions, through a QP layer in PyTorch."""

import torch

from flexqp.interop.torch import QPLayer

torch.manual_seed(0)
allocate = QPLayer(P=torch.eye(4), A=torch.ones(1, 4), b=1.0, lb=0.0)
features = torch.randn(128, 3)
decisions = allocate(q=features @ (0.3 * torch.randn(3, 4)))

prices = torch.zeros(3, 4, requires_grad=True)
for step in range(61):
    loss = (allocate(q=features @ prices) - decisions).square().sum(1).mean()
    (gradient,) = torch.autograd.grad(loss, prices)
    prices.data -= 0.5 * gradient
    if step % 20 == 0:
        print(f"step {step:2}: loss {loss.item():.5f}")
