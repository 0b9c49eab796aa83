"""What any program needs: the cache, the console, files, signals and threads."""
