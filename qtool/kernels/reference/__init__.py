"""The NumPy backend, which defines the results. `api` documents and checks the arguments."""

from qtool.kernels.reference.bits import pack, pack_rows, pick, transpose, unpack, unpack_rows
from qtool.kernels.reference.codebooks import fit_codebook
from qtool.kernels.reference.decoding import decode, decode_ggml
from qtool.kernels.reference.encoding import encode
from qtool.kernels.reference.feedback import add_product, plan_feedback, round_groups
from qtool.kernels.reference.groups import fit_groups
from qtool.kernels.reference.q8_0 import encode_q8_0
from qtool.kernels.reference.scales import round_scale
from qtool.kernels.reference.search import search
from qtool.kernels.reference.statistics import error_sums, ranges
