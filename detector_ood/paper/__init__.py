"""The paper's experiments that are not a table of methods: toy densities, t-SNE and ablations."""
