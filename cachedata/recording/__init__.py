"""The recorded route: the user's code runs, while its loads are cached and its pixel work is put off."""
