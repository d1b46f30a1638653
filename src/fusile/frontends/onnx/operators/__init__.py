"""One importer for each ONNX operator and opset, a family to a file. Every file here is loaded."""
