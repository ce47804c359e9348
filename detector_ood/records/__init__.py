"""What a detector found on a data set, kept so that it runs once an image. Fitting and evaluation read only this."""
