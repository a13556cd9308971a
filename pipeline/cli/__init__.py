"""The `pipeline` command: thin recipes over the public interface."""
