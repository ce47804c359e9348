"""The public classes and functions, which say how the layers below combine."""
