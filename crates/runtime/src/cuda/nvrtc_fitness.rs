//! Whether one installed NVRTC can compile for a GPU. A machine often has several, of which some are too old.

use std::ffi::c_int;

use libloading::Library;

/// The first version that assembles `st.async`, through which the blocks of a cluster exchange.
const OLDEST_VERSION: (c_int, c_int) = (12, 1);
/// wavefold runs on nothing older, so an older GPU has no say.
const OLDEST_CAPABILITY: (u32, u32) = (8, 0);

/// Fails with the reason if `nvrtc` cannot compile for GPUs of all these compute capabilities.
pub(super) fn check(nvrtc: &Library, capabilities: &[(u32, u32)]) -> Result<(), String> {
    let Abilities { version, architectures } =
        Abilities::of(nvrtc).ok_or("it does not answer as NVRTC does")?;
    let name = format!("version {}.{}", version.0, version.1);
    let has_clusters = capabilities.iter().any(|&(major, _)| major >= 9);
    if has_clusters && version < OLDEST_VERSION {
        return Err(format!("{name} is older than {}.{}", OLDEST_VERSION.0, OLDEST_VERSION.1));
    }
    let is_unknown = |&&(major, minor): &&(u32, u32)| {
        (major, minor) >= OLDEST_CAPABILITY && !architectures.contains(&((10 * major + minor) as c_int))
    };
    match capabilities.iter().find(is_unknown) {
        Some((major, minor)) => Err(format!("{name} cannot compile for compute capability {major}.{minor}")),
        None => Ok(()),
    }
}

struct Abilities {
    version: (c_int, c_int),
    /// Each as 10 * major + minor.
    architectures: Vec<c_int>,
}

impl Abilities {
    fn of(nvrtc: &Library) -> Option<Self> {
        type WritesTwo = unsafe extern "C" fn(*mut c_int, *mut c_int) -> u32;
        type Writes = unsafe extern "C" fn(*mut c_int) -> u32;
        let succeeds = |status| (status == 0).then_some(());
        let (mut version, mut count) = ((0, 0), 0);
        // SAFETY: these are the functions' signatures, and the list has the length that NVRTC asked for.
        unsafe {
            succeeds(nvrtc.get::<WritesTwo>("nvrtcVersion").ok()?(&mut version.0, &mut version.1))?;
            succeeds(nvrtc.get::<Writes>("nvrtcGetNumSupportedArchs").ok()?(&mut count))?;
            let mut architectures = vec![0; usize::try_from(count).ok()?];
            succeeds(nvrtc.get::<Writes>("nvrtcGetSupportedArchs").ok()?(architectures.as_mut_ptr()))?;
            Some(Self { version, architectures })
        }
    }
}
