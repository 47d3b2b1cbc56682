/* For LD_PRELOAD: while a file named "slow" lies in the server's data folder, each fsync takes 10 ms more. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

#define SLOWED(name) \
    int name(int file) \
    { \
        int (*real)(int) = dlsym(RTLD_NEXT, #name); \
        if (access("slow", F_OK) == 0) \
            usleep(10 * 1000); \
        return real(file); \
    }

SLOWED(fsync)
SLOWED(fdatasync)
