"""Files that users write, in our format and in others', read into the same tasks and entries."""
