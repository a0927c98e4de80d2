"""`torch_cuda_graph`: training steps as CUDA graphs, one for each of a few capacities."""
