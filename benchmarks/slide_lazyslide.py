"""A slide to features with LazySlide. Run by the Python of an environment that has it, not by ours."""

import json
import multiprocessing
import os
import sys
import time

import lazyslide
import wsidata

if __name__ == "__main__":
    if sys.platform == "linux":  # workers that are not forked import it again, which would count against it
        multiprocessing.set_start_method("fork", force=True)
    start = time.perf_counter()
    slide = wsidata.open_wsi(sys.argv[1], reader="openslide")
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 256, mpp=0.5)
    values = lazyslide.tl.feature_extraction(
        slide, "resnet18.a1_in1k", device="cpu", num_workers=os.cpu_count(), pbar=False, return_features=True
    )
    print(json.dumps({"seconds": time.perf_counter() - start, "tiles": len(values)}))
