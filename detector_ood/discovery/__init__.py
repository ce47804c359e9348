"""What is new in some records: the flagged boxes in groups, and what people say about them."""
