"""Task folders, which are GPU MODE's format. The runner reads them, and their code imports `utils`."""
