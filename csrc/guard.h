/* Keeps a mapped file from ending the process.
 *
 * A write through a mapping raises SIGBUS if the file has been truncated, if its disk has failed, or if a
 * copy-on-write file system is full. For a guarded mapping, the handler puts private memory full of zeros in
 * its place, and the write goes on. Any other SIGBUS has the effect that it had before.
 *
 * Both functions need the GIL. No thread that touches a guarded mapping may block SIGBUS.
 */
#pragma once

#include "os.h"

/* False if there is no memory. */
bool guard_add(void *mapping, size_t bytes);
/* It must come before the mapping is unmapped. */
void guard_remove(void *mapping);
