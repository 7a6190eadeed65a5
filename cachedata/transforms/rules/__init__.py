"""The rules for torchvision's transforms, a file for each family."""
