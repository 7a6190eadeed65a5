"""The kinds of SOURCE besides an image folder with classes: lists of images, tar shards and scripts."""
