//! Named places where a test can break the product on purpose, to show that a checker notices.

/// Whether the named fault is injected. Without the feature `fault-points` it never is.
#[cfg(not(feature = "fault-points"))]
#[macro_export]
macro_rules! fault {
    ($name:expr) => {{
        let _: &str = $name;
        false
    }};
}

/// Whether the named fault is injected on this thread.
#[cfg(feature = "fault-points")]
#[macro_export]
macro_rules! fault {
    ($name:expr) => {
        $crate::fault::injected() == Some($name)
    };
}

#[cfg(feature = "fault-points")]
thread_local! {
    static INJECTED: std::cell::Cell<Option<&'static str>> = const { std::cell::Cell::new(None) };
}

/// Switches on one fault, or none, for this thread.
#[cfg(feature = "fault-points")]
pub fn inject(name: Option<&'static str>) {
    INJECTED.set(name);
}

#[cfg(feature = "fault-points")]
pub fn injected() -> Option<&'static str> {
    INJECTED.get()
}
