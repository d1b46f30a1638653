"""From an ONNX file to a program. Opsets end here."""
