/* The product of bfloat16 pairs on Intel's tile registers (AMX). */
#ifndef ORT_TRAINER_AMX_H
#define ORT_TRAINER_AMX_H

#include "products/tiles.h"

enum { AMX_ROWS = 2 * PANEL };

/* The first call asks the system for the registers, and tests the product. */
int amx_is_usable(void);

/* As `multiply_packed`. */
void multiply_with_amx(const Block *);

#endif
