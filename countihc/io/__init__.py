"""Tables, atomic writes, manifests and the output directory."""
