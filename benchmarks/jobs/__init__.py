"""One module for each area. Importing a module registers its jobs."""
