// The kernels as one translation unit, and their entry points. Each file builds on those above.
#include "vector.h"
#include "launch.h"
#include "threads.c"
#include "rows.c"
#include "rowwise.c"
#include "choose.c"
#include "panel.c"
#include "layout.c"
#include "matrix.c"
#include "pack.c"
#include "linear.c"
#include "experts.c"
#include "pages.c"
#include "flash.c"
#include "attention.c"
#include "recurrent.c"
#include "sample.c"

#define KERNELS                                                                                 \
    X(Pack) X(Begin) X(Embed) X(Prepare) X(Activate) X(Softcap) X(Add) X(Blend) X(Copy) X(Last) \
    X(Route) X(Pick) X(Linear) X(Experts) X(Append) X(Attend) X(Conv) X(Delta) X(Scan) X(Sample)

#define X(name) KERNEL_##name,
enum { KERNELS };
#undef X

#define X(name) #name " "
const char *mag_kernels(void) { return KERNELS; }
#undef X

void mag_run(Pool *pool, const Launch *launches, int64_t count) {
    uint32_t mode = flush_denormals();
    for (const Launch *launch = launches; launch < launches + count; launch++) {
        switch (launch->kernel) {
#define X(name) \
    case KERNEL_##name: run_##name(pool, launch->record); break;
            KERNELS
#undef X
        }
    }
    set_float_mode(mode);
}
