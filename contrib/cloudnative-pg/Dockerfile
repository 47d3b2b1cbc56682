# An image volume for CloudNativePG. `make package` puts this file into the folder that it is built from.
FROM scratch
COPY lib /lib
COPY share /share
COPY licenses /licenses
