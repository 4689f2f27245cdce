"""The classic first example, as written for nn.DataParallel, with that one line changed.

Each of these prints the same ten losses:

    python examples/own_loop.py
    shardwise run --devices 2 --layout dp=2 examples/own_loop.py
    shardwise run --devices 2 --layout pp=2 examples/own_loop.py
"""

import torch
from torch import nn

import shardwise

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(10, 100), nn.ReLU(), nn.Linear(100, 1))
model = shardwise.parallelize(model)  # Was: nn.DataParallel(model)
model.to(device)

criterion = nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
inputs, targets = torch.randn(100, 10).to(device), torch.randn(100, 1).to(device)

for epoch in range(1, 11):
    optimizer.zero_grad()
    loss = criterion(model(inputs), targets)
    loss.backward()
    optimizer.step()
    print(f"Epoch {epoch:2}: loss {loss.item():.4f}")
