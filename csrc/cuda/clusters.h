// Which kernels are safe on a small part of a GPU. There are two dangers in clusters
// of more than two blocks.
//
// A cluster needs adjacent SMs. With few SMs there may be only one such place, and a kernel that
// waits there for a peer, be it ours or NCCL's, then keeps the GEMM that the peer needs from
// starting.
//
// With many shares of the SMs under MPS, cuBLASLt's kernels also leave tiles of the output
// unwritten, and report nothing. That was seen with cuBLAS 13.1 on an H100, in torch.mm too. Which
// shares are hit is not known, so each process under MPS tries its own.
#pragma once

#include "cuda/matmul.h"

namespace fp8overlap {

// Runs a few GEMMs on the current device, if it is under MPS. Call it before any other.
void check_clusters_under_mps(int device);

// Whether that check has found unwritten tiles.
bool has_broken_clusters(int device);

// For the current device: the most blocks that a cluster may have, and whether an algorithm keeps
// to that.
int largest_cluster();
bool has_safe_clusters(const Algorithm& algorithm);

}  // namespace fp8overlap
