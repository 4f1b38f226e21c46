"""What is logged of single calls to torch. Only the function mode sees those."""
