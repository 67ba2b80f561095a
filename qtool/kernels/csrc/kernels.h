/* Every kernel, by name. Compiled once for each instruction set.
 *
 * A kernel takes and checks all its arguments first, and touches no data if one is wrong.
 */
#pragma once

#include "bits.h"
#include "codebooks.h"
#include "decode.h"
#include "encode.h"
#include "feedback.h"
#include "ggml.h"
#include "groups.h"
#include "linear.h"
#include "palette.h"
#include "products.h"
#include "q8_0.h"
#include "ranges.h"
#include "scales.h"
#include "search.h"
#include "sums.h"
#include "transpose.h"

static void run_kernel(Call *call) {
    static const struct {
        const char *name;
        void (*run)(Call *);
    } kernels[] = {
        {"decode", decode},
        {"decode_ggml", decode_ggml},
        {"encode", encode},
        {"linear", linear},
        {"ranges", ranges},
        {"error_sums", error_sums},
        {"search", search},
        {"round_scale", round_scale},
        {"unpack", unpack},
        {"pack", pack},
        {"transpose", transpose},
        {"pick", pick_entries},
        {"unpack_rows", unpack_rows},
        {"pack_rows", pack_rows},
        {"fit_groups", fit_groups},
        {"round_groups", round_groups},
        {"plan_feedback", plan_feedback},
        {"add_product", add_product},
        {"encode_q8_0", encode_q8_0},
        {"fit_codebook", fit_codebook},
    };
    kernels[TAKE_CHOICE(call, kernels)].run(call);
}
