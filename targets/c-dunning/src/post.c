// Preview 1 has no network, so this calls wasi:http itself, in the component model's canonical ABI.
// The signatures follow from sdk/wasi; `wit-bindgen c` writes whole bindings.

#include "post.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define IMPORT(interface, name) __attribute__((import_module("wasi:" interface "@0.2.0"), import_name(name)))
#define HTTP(name) IMPORT("http/types", name)

typedef int32_t Handle;

// Results that do not fit in a register. A tag of 0 is `ok`, or `none`.
typedef struct { uint8_t failed; Handle handle; } Opened;
typedef struct { uint8_t failed; union { Handle handle; uint64_t error[4]; }; } Outcome;
typedef struct { uint8_t is_ready; struct { uint8_t was_taken; Outcome outcome; } value; } Polled;

enum { METHOD_POST = 2, SCHEME_HTTPS = 1 };

HTTP("[constructor]fields") Handle new_fields(void);
HTTP("[constructor]outgoing-request") Handle new_request(Handle headers);
HTTP("[constructor]request-options") Handle new_options(void);
HTTP("[method]request-options.set-first-byte-timeout") int set_timeout(Handle, bool some, uint64_t ns);
HTTP("[method]outgoing-request.set-method") int set_method(Handle, int tag, const char *, size_t);
HTTP("[method]outgoing-request.set-scheme") int set_scheme(Handle, bool some, int tag, const char *, size_t);
HTTP("[method]outgoing-request.set-authority") int set_authority(Handle, bool some, const char *, size_t);
HTTP("[method]outgoing-request.set-path-with-query") int set_path(Handle, bool some, const char *, size_t);
HTTP("[method]outgoing-request.body") void open_body(Handle, Opened *);
HTTP("[method]outgoing-body.write") void open_stream(Handle, Opened *);
HTTP("[static]outgoing-body.finish") void finish_body(Handle, bool some, Handle trailers, Outcome *);
HTTP("[method]future-incoming-response.subscribe") Handle subscribe(Handle);
HTTP("[method]future-incoming-response.get") void get_response(Handle, Polled *);
HTTP("[method]incoming-response.status") int get_status(Handle);
HTTP("[resource-drop]future-incoming-response") void drop_future(Handle);
HTTP("[resource-drop]incoming-response") void drop_response(Handle);
IMPORT("http/outgoing-handler", "handle") void send_request(Handle, bool some, Handle options, Outcome *);
IMPORT("io/streams", "[method]output-stream.blocking-write-and-flush") void put(Handle, const char *, size_t, Outcome *);
IMPORT("io/streams", "[resource-drop]output-stream") void drop_stream(Handle);
IMPORT("io/poll", "[method]pollable.block") void block(Handle);
IMPORT("io/poll", "[resource-drop]pollable") void drop_pollable(Handle);

// The host allocates through this.
__attribute__((export_name("cabi_realloc"))) void *cabi_realloc(void *old, size_t old_size, size_t align, size_t size) {
    (void)old_size;
    return size ? realloc(old, size) : (void *)align;
}

int post(const char *host, const char *path, const char *body, size_t length, unsigned timeout_s) {
    Handle request = new_request(new_fields()), options = new_options();
    if (set_method(request, METHOD_POST, NULL, 0) || set_scheme(request, true, SCHEME_HTTPS, NULL, 0) ||
        set_authority(request, true, host, strlen(host)) || set_path(request, true, path, strlen(path)) ||
        set_timeout(options, true, timeout_s * UINT64_C(1000000000))) {
        return POST_NO_ANSWER;
    }

    Opened outgoing, stream;
    Outcome future, unused;
    open_body(request, &outgoing);
    send_request(request, true, options, &future);
    if (future.failed) {
        return POST_NO_ANSWER;
    }
    // If writing fails, the response says why.
    open_stream(outgoing.handle, &stream);
    put(stream.handle, body, length, &unused);
    drop_stream(stream.handle);
    finish_body(outgoing.handle, false, 0, &unused);

    Handle arrival = subscribe(future.handle);
    block(arrival);
    drop_pollable(arrival);
    Polled polled;
    get_response(future.handle, &polled);
    drop_future(future.handle);
    if (polled.value.outcome.failed) {
        return POST_NO_ANSWER;
    }
    int status = get_status(polled.value.outcome.handle);
    drop_response(polled.value.outcome.handle);
    return status;
}
