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

#define KERNELS                                                                              \
    X(Pack) X(Begin) X(Embedding) X(Prepare) X(ActAndMul) X(Softcap) X(ResidualAdd)          \
    X(DynamicConv) X(Copy) X(GatherRow) X(TopKRouter) X(Argmax) X(Linear) X(Experts)         \
    X(Append) X(Attend) X(ShortConv) X(GatedDeltaRule) X(SelectiveScan) X(Sample)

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
