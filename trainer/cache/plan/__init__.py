"""From the sources to a plan of samples and their keys, with no encoder. `plan` and `preview` use it too."""
