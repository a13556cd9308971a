"""Between batches and a model: converters, masks, and an adapter for each framework.

Only the adapters import a framework, and `import pipeline` imports no adapter.
"""
