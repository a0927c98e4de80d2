"""`torch_cuda_graph`: the forward and backward pass as one CUDA graph for each shape of batch."""
