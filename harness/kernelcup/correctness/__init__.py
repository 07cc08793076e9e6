"""The rules that say when an answer is right, for every format. They run in the judge."""
