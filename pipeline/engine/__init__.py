"""Tables, blocks, stages, threads and the iterator: what every source and stage stands on."""
