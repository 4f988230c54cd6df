#pragma once

#include "formats/torch/zip_writer.h"
#include "tools/convert/provenance.h"
