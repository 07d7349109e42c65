//! Transposes f32 matrices, four by four where they have such blocks.

/// Writes the transpose of a `rows` x `columns` matrix. The `strides` are from row to row, in `from`
/// and in `to`.
pub(crate) fn transpose(
    from: &[f32],
    to: &mut [f32],
    [rows, columns]: [usize; 2],
    strides: [usize; 2],
) {
    if rows * columns == 0 {
        return;
    }
    assert!((rows - 1) * strides[0] + columns <= from.len());
    assert!((columns - 1) * strides[1] + rows <= to.len());
    let (from, to) = (from.as_ptr(), to.as_mut_ptr());
    let places = |row: usize, column: usize| {
        (
            from.wrapping_add(row * strides[0] + column),
            to.wrapping_add(column * strides[1] + row),
        )
    };
    if rows.min(columns) < 4 {
        for (from, to) in
            (0..rows).flat_map(|row| (0..columns).map(move |column| places(row, column)))
        {
            // SAFETY: both matrices were checked to have this element.
            unsafe { *to = *from };
        }
        return;
    }
    // A last block that would hang over overlaps the one before it.
    for row in (0..rows).step_by(4) {
        for column in (0..columns).step_by(4) {
            let (from, to) = places(row.min(rows - 4), column.min(columns - 4));
            // SAFETY: both matrices were checked to have this block.
            unsafe { transpose_block(from, to, strides) };
        }
    }
}

/// # Safety
/// Both must have four rows of four.
#[inline(always)]
unsafe fn transpose_block(from: *const f32, to: *mut f32, [from_stride, to_stride]: [usize; 2]) {
    // SAFETY: the caller vouches for the rows, and every x86-64 has SSE.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
            let mut rows = [0, 1, 2, 3].map(|i| _mm_loadu_ps(from.add(i * from_stride)));
            let [a, b, c, d] = &mut rows;
            _MM_TRANSPOSE4_PS(a, b, c, d);
            for (i, row) in rows.into_iter().enumerate() {
                _mm_storeu_ps(to.add(i * to_stride), row);
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            let rows = [0, 1, 2, 3].map(|i| from.add(i * from_stride).cast::<[f32; 4]>().read());
            for i in 0..4 {
                to.add(i * to_stride)
                    .cast::<[f32; 4]>()
                    .write(rows.map(|row| row[i]));
            }
        }
    }
}
