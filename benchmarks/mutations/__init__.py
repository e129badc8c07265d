"""Breaking the product on purpose, to see that the tests notice."""
