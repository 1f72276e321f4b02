#pragma once

#include <stddef.h>

enum {
    POST_NO_ANSWER = 0,
    // The most that WASI takes in one blocking write.
    POST_MAX_BYTES = 4096,
};

// Sends one HTTPS POST, and returns its status.
int post(const char *host, const char *path, const char *body, size_t length, unsigned timeout_s);
