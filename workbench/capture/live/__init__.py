"""The program's nodes, tensors and memory, known without being kept alive."""
