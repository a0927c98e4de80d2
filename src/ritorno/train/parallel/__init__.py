"""One job in several processes, on torch.distributed."""
