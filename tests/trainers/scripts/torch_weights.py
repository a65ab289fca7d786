import torch


def weights_of(model):
    return {name: tensor.detach().numpy().copy() for name, tensor in model.state_dict().items()}


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def loss_of(model):
    inputs = torch.randn(16, 8)
    return (model(inputs) - inputs[:, :1]).square().mean()


def take_step(model, optimizer):
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()
