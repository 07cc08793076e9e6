"""The process that holds the seed, the reference and the verdict. It never imports an entry."""
