"""The `autograd-workbench` command."""
