"""A trained model for other runtimes: as an ONNX graph, or its weights as safetensors."""
