//! A run of a benchmark changes only its own sections of the page.

#[path = "../benches/common/page.rs"]
mod page;

use page::Page;

#[test]
fn a_section_is_replaced_in_place_unless_it_has_more_rows() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let page = Page { path: folder.path().join("page.md"), introduction: "# Old\n" };
    assert!(page.update("Depth (f16)", "| 1 |\n| 2 |\n")?);
    assert!(page.update("Depth", "| 3 |\n")?);

    let page = Page { introduction: "# New\n", ..page };
    assert!(page.update("Depth (f16)", "| 4 |\n| 5 |\n")?);
    assert!(!page.update("Depth (f16)", "| 6 |\n")?);
    let wanted = "# New\n\n## Depth (f16)\n\n| 4 |\n| 5 |\n\n## Depth\n\n| 3 |\n";
    assert_eq!(std::fs::read_to_string(&page.path)?, wanted);
    Ok(())
}
