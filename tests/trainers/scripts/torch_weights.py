def weights_of(model):
    return {name: tensor.detach().numpy().copy() for name, tensor in model.state_dict().items()}
