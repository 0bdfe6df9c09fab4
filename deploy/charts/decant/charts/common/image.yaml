# The image that the charts run. `make image` writes this file.
repository: localhost/decant
digest: ""
