"""Plain Python functions as entries. The runner reads them."""
