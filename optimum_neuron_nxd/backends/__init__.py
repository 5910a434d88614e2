"""What compiles graphs and runs them."""
