"""What a schema asks for, whether anything satisfies it, and what it will cost to compile."""
