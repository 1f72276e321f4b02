// Reads "LETTER ADDRESS" on stdin, and mails letters/LETTER.txt through the host in its first argument.

#include <stdio.h>

#include "post.h"

enum { ATTEMPTS = 3, TIMEOUT_S = 600 };

int main(int argc, char **argv) {
    char name[32], address[128], path[192], letter[POST_MAX_BYTES];
    if (argc != 2 || scanf("%31s %127s", name, address) != 2) {
        fputs("usage: echo LETTER ADDRESS | dunning HOST\n", stderr);
        return 1;
    }

    snprintf(path, sizeof path, "letters/%s.txt", name);
    FILE *file = fopen(path, "r");
    if (!file) {
        perror(path);
        return 1;
    }
    size_t length = fread(letter, 1, sizeof letter, file);
    fclose(file);

    snprintf(path, sizeof path, "/v1/mailboxes/%s/letters", address);
    int status = POST_NO_ANSWER;
    for (int attempt = 0; attempt < ATTEMPTS && (status == POST_NO_ANSWER || status >= 500); attempt++) {
        status = post(argv[1], path, letter, length, TIMEOUT_S);
    }
    if (status / 100 != 2) {
        fprintf(stderr, "the letter was not accepted (%d)\n", status);
        return 1;
    }
    printf("Sent the %s letter to %s.\n", name, address);
    return 0;
}
